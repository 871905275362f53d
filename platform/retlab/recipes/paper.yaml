# RetMAE as published, image-only. The defaults are the paper's, so nothing differs.
{}
