"""The small set of digits that ships with the package."""

from importlib import resources

import numpy as np

from burnjax.data.datasets import ArrayDataset, LabelledImages, stratified_split

_CLASSES = tuple("0123456789")


def load_digits() -> LabelledImages:
    """Return the 1,797 UCI digits of E. Alpaydin and C. Kaynak, which ship with burnjax.

    Images are `[1, 8, 8]`, from 0 to 16. The same fifth of each class is always the test set.
    """
    with resources.as_file(resources.files("burnjax.data") / "assets" / "digits.csv.gz") as path:
        table = np.loadtxt(path, np.uint8, delimiter=",")
    digits = ArrayDataset(table[:, :-1].reshape(-1, 1, 8, 8), table[:, -1].astype(np.int32))
    train, test = stratified_split(digits.arrays[1], 0.2)
    return LabelledImages(ArrayDataset(*digits[train]), ArrayDataset(*digits[test]), _CLASSES)
