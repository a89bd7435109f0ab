"""Each function here looks in a conflict for one clue. `causes` weighs them."""
