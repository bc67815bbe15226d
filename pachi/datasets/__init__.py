"""What users bring: sheets, folders of slides, and patch datasets."""
