"""`raypar.plan`: which layouts fit a model, from its config alone."""
