from retlab.cli import main

main()
