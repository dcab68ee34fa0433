"""An nnU-Net results folder, in blockpredict and in nnunetv2's own predictor."""
