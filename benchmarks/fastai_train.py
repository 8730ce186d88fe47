"""The usual alternative for a directory of photos: fastai_train.py DIRECTORY TIMM_NAME SETTINGS SEED

SETTINGS is EPOCHS,BATCH_SIZE,LR,LR_MULT. It prints the accuracy on DIRECTORY/validation.
"""

import sys

from fastai.vision import all as vision


def main(directory: str, backbone: str, settings: str, seed: str) -> None:
    epochs, batch_size, lr, lr_mult = settings.split(",")
    vision.set_seed(int(seed))
    loaders = vision.ImageDataLoaders.from_folder(
        directory, valid="validation", item_tfms=vision.Resize(224), bs=int(batch_size), num_workers=0
    )
    learner = vision.vision_learner(loaders, backbone, metrics=vision.accuracy)
    # Scoring after every epoch is optional, so it does not count against fastai's time.
    validation_loader = loaders.valid
    loaders.loaders[1] = loaders.test_dl(validation_loader.items[:2], with_labels=True)
    learner.fine_tune(int(epochs), float(lr), lr_mult=float(lr_mult))
    print(f"\n{learner.validate(dl=validation_loader)[-1]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
