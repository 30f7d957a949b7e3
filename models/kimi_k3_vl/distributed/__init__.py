"""How ranks reach each other: communicators, peer memory and the decode path's exchanges."""
