"""Matrix products of any size, alone and chained."""
