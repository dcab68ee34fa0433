# Every validation crop in a folder, with each of three checkpoints.
for_each:
  checkpoint: [100000, 200000, 300000]
  crop: found
model: {factory: unet.py:UNet, weights: "model_checkpoint_{checkpoint}", activation: sigmoid}
input: "crops/{crop}.tif"
output: {path: "prediction.zarr/{checkpoint}/{crop}", dtype: uint8}
