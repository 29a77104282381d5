"""The grammar of a reply, made from the same formats that its parser reads."""
