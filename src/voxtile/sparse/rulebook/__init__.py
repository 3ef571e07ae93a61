"""Which rows meet which: sets of sites, neighbour tables and the rulebooks that hold them."""
