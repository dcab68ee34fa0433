"""Trains and predicts with nnunetv2, in its own environment. Its folders are in `nnUNet_*`."""

import argparse
import json
import os
from pathlib import Path

import torch

DATASET = 1
STAGES = 3  # nnU-Net's own plans would take hours on a CPU


def train(configuration: str, steps: int, patch: int, features: int) -> None:
    """Plan the dataset, shrink the net, and train fold 0 for one short epoch."""
    from nnunetv2.experiment_planning import plan_and_preprocess_api as planning
    from nnunetv2.run.run_training import get_trainer_from_args

    planning.extract_fingerprints([DATASET], num_processes=1)
    planning.plan_experiments([DATASET])
    (path,) = Path(os.environ["nnUNet_preprocessed"]).glob("*/nnUNetPlans.json")  # noqa: SIM112
    plans = json.loads(path.read_text())
    planned = plans["configurations"][configuration]
    ndim = len(planned["patch_size"])
    planned |= {"patch_size": [patch] * ndim, "batch_size": 2 if ndim == 3 else 16}
    planned["architecture"]["arch_kwargs"] |= {
        "n_stages": STAGES,
        "features_per_stage": [features << stage for stage in range(STAGES)],
        "kernel_sizes": [[3] * ndim] * STAGES,
        "strides": [[1] * ndim] + [[2] * ndim] * (STAGES - 1),
        "n_conv_per_stage": [2] * STAGES,
        "n_conv_per_stage_decoder": [2] * (STAGES - 1),
    }
    path.write_text(json.dumps(plans))
    planning.preprocess([DATASET], configurations=[configuration], num_processes=[1])
    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112 (no processes for augmentation)
    trainer = get_trainer_from_args(str(DATASET), configuration, 0, device=torch.device("cpu"))
    trainer.num_epochs, trainer.num_val_iterations_per_epoch = 1, 2
    trainer.num_iterations_per_epoch, trainer.initial_lr = steps, 0.02
    trainer.run_training()


def predict(folder: str, image: str, output: str, mirrors: bool) -> None:
    """Predict in this one process, which spares it the start of its pools."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(device=torch.device("cpu"), use_mirroring=mirrors, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(folder, use_folds=None)
    predictor.predict_from_files_sequential([[image]], [str(Path(output).with_suffix(""))])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["train", "predict"])
    parser.add_argument("arguments", nargs="+")
    parser.add_argument("--no-mirroring", action="store_true")
    options = parser.parse_args()
    if options.command == "train":
        train(options.arguments[0], *map(int, options.arguments[1:]))
    else:
        for first in range(0, len(options.arguments), 3):
            predict(*options.arguments[first : first + 3], mirrors=not options.no_mirroring)
