"""Each module here builds one signature and its variants, and checks them against a reference."""
