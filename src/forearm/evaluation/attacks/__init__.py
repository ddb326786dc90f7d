"""The attacks. `protocol` defines their interface, and `registry` lists them."""
