import numpy as np
import pytest
from PIL import Image

from burnjax import InputError, data
from burnjax.data.vision import images
from burnjax.data.vision.image_folder import load_labelled_images
from tests.helpers import assert_trees_equal

GREY = np.uint8([[0, 50, 100], [150, 200, 255]])
COLOUR = np.stack([GREY, 255 - GREY, GREY // 2], -1)


def write(root, *names, size=(3, 2), colour=9):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L" if isinstance(colour, int) else "RGB", size, colour).save(root / name, "PNG")
    return root


def read(path, channels=3):
    dataset, _ = data.load_images([path], (channels, 2, 3))
    return dataset[0].transpose(1, 2, 0)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("rgb.BMP", Image.fromarray(COLOUR), COLOUR),
        ("grey.png", Image.fromarray(GREY), GREY),
        ("bits.png", Image.fromarray(GREY > 99), (GREY > 99) * 255),
        ("palette.gif", Image.fromarray(COLOUR).quantize(), COLOUR),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), COLOUR),
        ("deep.png", Image.fromarray(GREY * np.uint16(257)), GREY),
        ("deep.pgm", Image.fromarray(GREY * np.uint16(257)), GREY),
        ("deep.tiff", Image.fromarray((GREY * np.uint16(257)).astype(">u2")), GREY),
        ("alpha.png", Image.fromarray(np.dstack([0 * COLOUR, GREY])), 255 - GREY),
        ("grey_alpha.png", Image.fromarray(np.dstack([0 * GREY, GREY])), 255 - GREY),
    ],
)
def test_each_mode_gives_its_true_pixels(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    expected = np.broadcast_to(np.atleast_3d(expected), (2, 3, 3)).astype(np.uint8)
    assert_trees_equal(read(tmp_path / name), expected)


@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_a_transparent_colour_is_white(tmp_path, scale):
    Image.fromarray(GREY * scale).save(tmp_path / "a.png", transparency=50 * int(scale))
    assert read(tmp_path / "a.png", 1)[0, :, 0].tolist() == [0, 255, 100]


@pytest.mark.parametrize("suffix", ["JPG", "png", "tif", "webp"])
def test_exif_rotation_decides_size_and_pixels(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned clockwise.
    path = tmp_path / f"a.{suffix}"
    best = {"JPG": {"quality": 100}, "webp": {"lossless": True}}.get(suffix, {})
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif, **best)
    assert images.inspect_images([path])[0].size == (2, 3)
    np.testing.assert_allclose(read(path, 1)[..., 0], GREY, atol=1)


def test_class_numbers_come_from_training_and_strays_are_counted(tmp_path):
    write(tmp_path, "Train/dog/2.PNG", "Train/dog/1.png", "Train/cat/deep/1.png", "val/dog/1.png")
    write(tmp_path, "Train/cat/._1.png", "Train/.ipynb_checkpoints/1.png", "__MACOSX/a/1.png")
    write(tmp_path, "Train/dog/notes.txt", "cover.png", "test/unlabelled.png", "extra/a/1.png")
    (tmp_path / "Train/empty").mkdir()
    (tmp_path / "Train/dog/loop").symlink_to(tmp_path)
    folder = data.load_image_folder(tmp_path)
    assert (folder.classes, folder.test) == (("cat", "dog"), None)
    assert [path.name for path in folder.train.paths] == ["1.png", "1.png", "2.PNG"]
    assert folder.train.labels.tolist() == [0, 1, 1]
    assert_trees_equal(folder.valid[0], (np.full((1, 2, 3), 9, np.uint8), np.int32(1)))
    assert "(8): " in folder.notes[0]
    assert folder.notes[1].endswith(f"(1): {tmp_path / 'extra'}")


def test_a_class_may_be_named_train_or_have_an_accent_in_either_form(tmp_path):
    write(tmp_path, "train/1.png", "cafe\u0301/1.png")
    assert data.load_image_folder(tmp_path).classes == ("caf\xe9", "train")


def test_the_shape_comes_from_the_images_unless_given(tmp_path):
    write(tmp_path, "a/1.png", "a/2.png", size=(448, 100), colour=(7, 7, 7))
    write(tmp_path, "b/1.png", size=(5, 5))
    assert data.load_image_folder(tmp_path).train.shape == (1, 50, 224)
    write(tmp_path, "b/2.png", size=(4, 4), colour=(255, 0, 0))
    assert data.load_image_folder(tmp_path).train[3][0][:, 9, 9].tolist() == [255, 0, 0]
    folder = data.load_image_folder(tmp_path, size=4, channels=1)
    assert_trees_equal(folder.train[3][0], np.full((1, 4, 4), 76, np.uint8))
    assert folder.notes == (
        "Converted 3 of 4 images to 4 high and 4 wide.",
        "Converted 1 of 4 images to grey.",
    )


@pytest.mark.parametrize("capacity", [0, 100])
def test_a_set_is_cached_in_memory_only_if_it_fits(tmp_path, monkeypatch, capacity):
    monkeypatch.setattr(images, "MAX_CACHED_BYTES", capacity)
    write(write(tmp_path, "a/1.png"), "b/1.png", colour=3)
    loader = data.DataLoader(data.load_image_folder(tmp_path).train, 2)
    ((pixels, labels),) = loader
    assert (pixels[:, 0, 0, 0].tolist(), labels.tolist()) == ([9, 3], [0, 1])
    pixels[:] = 0
    (tmp_path / "b/1.png").unlink()
    if capacity:
        assert next(iter(loader))[0][:, 0, 0, 0].tolist() == [9, 3]
    else:
        with pytest.raises(InputError, match=r"Item 1 .*1\.png: there is no such file"):
            list(loader)


def test_all_unreadable_images_are_named_at_once(tmp_path):
    write(tmp_path, "a/good.png", "b/good.png")
    noise = Image.fromarray(np.random.default_rng(0).integers(0, 256, (300, 300), np.uint8))
    for path in (tmp_path / "a/cut.jpg", tmp_path / "a/cut.png"):
        noise.save(path)
        path.write_bytes(path.read_bytes()[:-500])
    Image.new("F", (2, 2), np.nan).save(tmp_path / "b/float.tif")
    (tmp_path / "b/page.png").write_text("<html>")
    (tmp_path / "b/link.png").symlink_to("gone.png")
    (tmp_path / "b/large.pgm").write_bytes(b"P5 10000 10000 255 ")
    (tmp_path / "b/larger.pgm").write_bytes(b"P5 99999 99999 255 ")
    with pytest.raises(InputError, match="7 of 9 images") as caught:
        data.load_image_folder(tmp_path)
    reasons = ["truncated"] * 2 + ["NaN"] + ["80,000,000"] * 2 + ["no such file", "damaged"]
    for line, reason in zip(str(caught.value).splitlines()[1:], reasons, strict=True):
        assert str(tmp_path) in line
        assert reason in line


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["train/cat/1.png", "train/dog/1.png", "test/dogs/1.png"], {}, "'dogs'.*mean 'dog'"),
        (["train/a/1.png", "val/a/1.png", "valid/a/1.png"], {}, "val and valid"),
        (["train/1.png", "test/1.png"], {}, "straight in test, train"),
        (["pets/cat/1.png", "pets/dog/1.png"], {}, r"\['pets'\], but needs two"),
        (["1.png"], {}, "none in a folder"),
        (["a/1.heic"], {}, "no images"),
        ([], {"channels": 4}, "1 or 3"),
        ([], {"size": 0}, "at least 1"),
    ],
)
def test_bad_folders_are_refused(tmp_path, names, options, message):
    with pytest.raises(InputError, match=message):
        data.load_image_folder(write(tmp_path, *names), **options)


def test_new_images_are_read_for_a_trained_model(tmp_path):
    write(tmp_path, "train/a/1.png", "test/b/1.png", "photo")
    for path in (tmp_path, tmp_path / "test"):
        labelled, _ = load_labelled_images(path, ("a", "b"), (3, 4, 4))
        assert [(image.shape, label) for image, label in labelled] == [((3, 4, 4), 1)]
    unlabelled, _ = data.load_images([tmp_path / "photo", tmp_path / "test"], (1, 2, 3))
    assert unlabelled.paths == (tmp_path / "photo", tmp_path / "test/b/1.png")
    assert next(iter(data.DataLoader(unlabelled, 2))).shape == (2, 1, 2, 3)


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("Train Data", "TestImages"),
        ("trainset", "test"),
        ("train/train", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_are_found_as_people_name_them(tmp_path, train, test):
    names = [f"{split}/{kind}/1.png" for split in (train, test) for kind in ("ant", "bee")]
    found = data.load_image_folder(write(tmp_path, *names, f"{train}/ant/2.png"))
    assert (found.classes, len(found.train), len(found.test)) == (("ant", "bee"), 3, 2)


@pytest.mark.parametrize(
    "others",
    [
        ["train_aug/ant"],
        ["test_old/ant", "Training Set/bee"],
        ["val_2023/ant", "val_2024/ant"],
        ["val_images/unlabelled"],
    ],
)
def test_a_name_that_only_resembles_a_split_spoils_no_exact_ones(tmp_path, others):
    folders = ["train/ant", "train/bee", "test/ant", *others]
    found = data.load_image_folder(write(tmp_path, *(f"{x}/1.png" for x in folders)))
    assert [path.parts[-3] for path in found.train.paths] == ["train", "train"]
    assert (found.valid, found.test.paths) == (None, (tmp_path / "test/ant/1.png",))
    assert found.notes[0].startswith("Skipped as not train, valid or test")
    assert all(x.split("/")[0] in found.notes[0] for x in others)


def test_railway_trains_stay_a_class_beside_test_tubes(tmp_path):
    write(tmp_path, "train/1.png", "test_tube/glass/1.png")
    assert data.load_image_folder(tmp_path).classes == ("test_tube", "train")


def test_flat_folders_are_refused_as_splits_only_if_their_other_words_agree(tmp_path):
    classes = write(tmp_path / "classes", "toy_train/1.png", "test_tube/1.png")
    assert data.load_image_folder(classes).classes == ("test_tube", "toy_train")
    with pytest.raises(ValueError, match="images straight in seg_test, seg_training_set"):
        data.load_image_folder(write(tmp_path / "x", "seg_training_set/1.png", "seg_test/1.png"))


@pytest.mark.parametrize("tops", [("toy_car", "toy_train"), ("2023", "2024")])
def test_classes_that_hold_the_same_folders_are_noted(tmp_path, tops):
    names = [f"{top}/{kind}/1.png" for top in tops for kind in ("blue", "red")]
    found = data.load_image_folder(write(tmp_path, *names))
    assert found.classes == tops
    assert "each holds the folders blue, red" in found.notes[0]
