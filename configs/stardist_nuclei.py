"""The factory of stardist.yaml."""


def nuclei(folder):
    from stardist.models import StarDist2D

    model = StarDist2D(None, name=folder)
    return lambda image: model.predict_instances(image[:, 0], axes="CYX")[0]
