"""The scripts that blockpredict runs against. None imports it: peers run in other environments."""
