"""The suite of the router."""

PACKAGE = "rafters.selection.routing"
