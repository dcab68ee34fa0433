model: {file: nnunet}
input: ct.nii.gz
output: organs.nii.gz
