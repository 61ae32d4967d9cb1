"""rillet beside other engines. README.md, in this folder, has the commands and the method."""
