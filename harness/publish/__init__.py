"""A score and its evidence in one folder, which anyone can check. No torch, git or DVC."""
