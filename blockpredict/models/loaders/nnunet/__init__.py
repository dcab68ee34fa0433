"""Loading a results folder of nnU-Net v2, without nnunetv2."""
