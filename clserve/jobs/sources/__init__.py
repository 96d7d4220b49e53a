"""The kinds of input. Readers import these modules too, so this one imports none of them."""
