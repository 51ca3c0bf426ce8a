import numpy as np
import pytest
from PIL import Image

import workbench as wb
from tests.helpers import parse

RAW = {"size": 4, "mean": 0, "std": 1}
RED = Image.new("RGB", (4, 4), (255, 0, 0))


def write(folder, *names, picture=RED, **options):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture.save(folder / name, **options)
    return folder


def pixels(source, **options):
    return 255 * next(iter(wb.zoo.pictures(source, **RAW | options)))["image"][0]


def labelled(data):
    return sorted((path.name, data.classes[label]) for path, label in zip(data.pictures, data.labels, strict=True))


@pytest.mark.parametrize(
    ("name", "picture", "colour"),
    [
        ("a.PNG", RED, (255, 0, 0)),
        ("a.JPEG", Image.new("L", (4, 4), 100), (100, 100, 100)),
        ("a.png", Image.new("I;16", (4, 4), 100 * 257), (100, 100, 100)),
        ("a.png", Image.new("1", (4, 4), 1), (255, 255, 255)),
        ("a.png", Image.new("RGBA", (4, 4), (0, 0, 255, 51)), (204, 204, 255)),
        ("a.png", Image.new("LA", (4, 4), (0, 0)), (255, 255, 255)),
        ("a.gif", RED.quantize(), (255, 0, 0)),
        ("a.jpg", Image.new("CMYK", (4, 4), (255, 0, 255, 0)), (0, 255, 0)),
        ("a.Tiff", Image.new("CMYK", (4, 4), (0, 0, 0, 255)), (0, 0, 0)),
    ],
    ids=lambda each: getattr(each, "mode", None),
)
def test_every_mode_gives_its_colour(tmp_path, name, picture, colour):
    np.testing.assert_allclose(pixels(write(tmp_path, name, picture=picture))[:, 2, 2], colour, atol=2)


def test_exif_rotation(tmp_path):
    lying, exif = np.arange(0, 240, 10, dtype=np.uint8).reshape(4, 6), Image.Exif()
    exif[0x0112] = 6  # turn clockwise to view
    write(tmp_path, "a.png", picture=Image.fromarray(lying), exif=exif)
    np.testing.assert_allclose(pixels(tmp_path, size=(6, 4), colours="grey")[0], np.rot90(lying, -1), atol=1e-3)


def test_preprocessing(tmp_path):
    array = np.random.default_rng(0).integers(256, size=(16, 24, 3), dtype=np.uint8)
    picture = Image.fromarray(array)
    write(tmp_path, "a.png", picture=picture)
    cropped = np.asarray(picture.resize((12, 8), Image.Resampling.BICUBIC))[2:6, 4:8]
    np.testing.assert_allclose(pixels(tmp_path, resize=8, layout="channels_last"), cropped, atol=1.01)
    stretched = np.asarray(picture.resize((4, 4), Image.Resampling.BILINEAR))
    got = pixels(tmp_path, resize="stretch", resample="bilinear", colours="BGR")
    np.testing.assert_allclose(got, stretched.transpose(2, 0, 1)[::-1], atol=1e-3)
    (feeds,) = wb.zoo.pictures(tmp_path, size=16, mean=[0.1, 0.2, 0.3], std=0.5, input="x")
    expected = (array[:, 4:20] / 255 - [0.1, 0.2, 0.3]) / 0.5
    np.testing.assert_allclose(feeds["x"], expected.transpose(2, 0, 1)[None].astype("f"), atol=1e-6, strict=True)


@pytest.mark.posix
def test_a_plain_folder_has_no_labels_and_stray_files_are_left(tmp_path):
    write(tmp_path, "b.png", "a.JPG", ".ipynb_checkpoints/a.png", "__MACOSX/a.png")
    for name in ("Thumbs.db", "notes.txt", "._a.JPG"):
        (tmp_path / name).write_text("not a picture")
    (tmp_path / "loop").symlink_to(tmp_path)
    data = wb.zoo.pictures(tmp_path, **RAW)
    assert ([path.name for path in data.pictures], data.labels, len(data[:1])) == (["a.JPG", "b.png"], None, 1)


def test_class_subfolders(tmp_path):
    write(tmp_path, "dog/1.png", "dog/young/2.png", "cat/3.png")
    data = wb.zoo.pictures(tmp_path, **RAW)
    assert (data.classes, labelled(data)) == (("cat", "dog"), [("1.png", "dog"), ("2.png", "dog"), ("3.png", "cat")])
    assert sorted(wb.zoo.pictures(tmp_path, **RAW, classes=["dog", "fox", "cat"]).labels) == [0, 0, 2]


@pytest.mark.parametrize(("first", "second"), [("train", "val"), ("Training", "Test_set"), ("train2017", "val2017")])
def test_a_folder_of_splits_has_the_classes_inside_them(tmp_path, first, second):
    write(tmp_path, f"{first}/cat/1.png", f"{first}/dog/2.png", f"{second}/dog/3.png")
    (tmp_path / "annotations").mkdir()
    assert labelled(wb.zoo.pictures(tmp_path, **RAW)) == [("1.png", "cat"), ("2.png", "dog"), ("3.png", "dog")]
    data = wb.zoo.pictures(tmp_path, **RAW, split=second.lower())
    assert (data.classes, data.labels.tolist()) == (("cat", "dog"), [1])


def test_a_split_may_have_no_labels(tmp_path):
    write(tmp_path, "train/cat/1.png", "train/dog/2.png", "test/3.png")
    assert labelled(wb.zoo.pictures(tmp_path, **RAW, split="train")) == [("1.png", "cat"), ("2.png", "dog")]
    data = wb.zoo.pictures(tmp_path, **RAW, split="test")
    assert (len(data), data.labels) == (1, None)


@pytest.mark.parametrize(
    ("folders", "options", "classes"),
    [
        (["bus", "train"], {}, ("bus", "train")),
        (["freight train", "steam train"], {}, ("freight train", "steam train")),
        (["cat/images", "dog/images"], {}, ("cat", "dog")),
        (["cat/train", "cat/val", "dog/train"], {}, ("cat", "dog")),
        (["cat/old", "cat/young", "dog/old"], {"classes": ["cat", "dog"]}, ("cat", "dog")),
        (["may/cat", "may/dog", "june/cat"], {"split": "may"}, ("cat", "dog")),
        (["train/cat", "val/cat"], {}, ("cat",)),
    ],
)
def test_classes_that_look_like_splits(tmp_path, folders, options, classes):
    data = wb.zoo.pictures(write(tmp_path, *(f"{folder}/a.png" for folder in folders)), **RAW, **options)
    assert data.classes == classes
    assert all(classes[label] in path.parts for path, label in zip(data.pictures, data.labels, strict=True))


@pytest.mark.parametrize(
    "names", ["A+ A- A AB-", "C C# C++", "<5 >5 x", "1.5mm 15mm", "1-2 1/2 x", "a A b B c C", "का कि"]
)
def test_signs_tell_labels_apart(tmp_path, names):
    rows = "".join(f"a.png,{name}\n" for name in names.split())
    (write(tmp_path, "a.png") / "l.csv").write_text(f"file,label\n{rows}", "utf-8")
    data = wb.zoo.pictures(tmp_path / "l.csv", **RAW)
    assert [data.classes[label] for label in data.labels] == names.split()


def test_class_numbers_need_not_reach_the_last_score(tmp_path):
    def accuracy(scores, **options):
        text = "g (float[1,3,4,4] image) => (y) { m = ReduceMean<keepdims=0>(image) y = Add(m, b) }"
        model = wb.load(parse(text, b=(np.arange(np.prod(scores)).reshape(scores) % 4).astype("f")))
        data = wb.zoo.pictures(write(tmp_path, "3/a.png", "998/b.png"), **RAW, **options)[:2]
        record = wb.measure.benchmark(model, engines=["onnxruntime"], data=data, seconds=0.01)
        return record.tables["engines"][0]["accuracy"]

    assert accuracy((1, 1000)) == 0.5
    for scores, options in [((1, 998), {}), ((1, 1000), {"classes": 999}), ((2, 1000), {})]:
        with pytest.raises(wb.WorkbenchError, match="score"):
            accuracy(scores, **options)


def test_numbered_subfolders_keep_their_numbers(tmp_path):
    data = wb.zoo.pictures(write(tmp_path, "10/a.png", "2/b.png"), **RAW)
    assert (sorted(data.labels), len(data.classes)) == ([2, 10], 11)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("file,label\nin/a.png,2\nin/é b.png,0\n", "utf-8"),
        ("in/a.png,2\r\nin/é b.png,0", "utf-8-sig"),
        ("Label\tName\tPath\n2\ttwo\tin/a.png\n0\tnone\tin/é b.png\n", "utf-16"),
        ('sep=;\nMy pictures, May\n\nfile;kind\n"in\\a.png"; 2,0\n;\nin/e\u0301 b.png ;0,0\n', "utf-8"),
        (",file,class id,\n0,in/a.png,2.000e+00,\n,file,class id,\n1,in/é b.png,0.0,\n", "utf-8"),
    ],
)
def test_a_csv_as_it_is_really_saved(tmp_path, text, encoding):
    write(tmp_path, "in/a.png", "in/é b.png")
    (tmp_path / "labels.csv").write_text(text, encoding, newline="")
    assert labelled(wb.zoo.pictures(tmp_path / "labels.csv", **RAW)) == [("a.png", "2"), ("é b.png", "0")]


def test_a_split_keeps_the_classes_of_the_whole_file(tmp_path):
    (write(tmp_path, "a.png", "b.png") / "l.csv").write_text("file,label,split\na.png,cat,train\nb.png,dog,test\n")
    data = wb.zoo.pictures(tmp_path / "l.csv", **RAW, split="test")
    assert (data.labels.tolist(), data.classes) == ([1], ("cat", "dog"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"file,label\na.png,1\nc.png,2\n", "Line 3 .* 'c.png', which does not exist"),
        (b"file,label\na.png,1\nb.png,\n", "Line 3 .* has no label"),
        (b"file,label\na,1\nb.png,1\n", "Line 2 .* names no picture"),
        (b"file,label\na.png,1\nTotal,1\n", "Line 3 .* names no picture"),
        (b"file,label\na.png,1\nb.png,1,5\n", "Line 3 .* more cells"),
        (b"file,label\na.png,1\nb.png,n/a\n", "Line 3 .* most are whole numbers"),
        (b"file,label\na.png,cat\nb.png,Cat\n", "Line 3 .* an earlier one is 'cat'"),
        (b"file,label\na.png,cat\nb.png,cat.\n", "Line 3 .* an earlier one is 'cat'"),
        (b"file,label\na.png,hot dog\nb.png,hot-dog\n", "Line 3 .* an earlier one is 'hot dog'"),
        (b"file,label\na.png,y\nb.png,Y\n", "Line 3 .* an earlier one is 'y'"),
        (b"file,label\na.png,cat\nb.png,cat\0\n", "Line 3 .* an earlier one is 'cat'"),
        (b"file;label\na.png;7\nb.png;1.000\n", "Line 3 .* most are whole numbers"),
        (b"file,split\na.png,train\nb.png,val\n", "which column"),
        (b"file,label\na.png,-1\n", "Line 2 .* none of"),
        (b"a.pgn,cat\nb.png,dog\n", "Line 1 .* names no picture"),
        (b"file,x,y\na.png,1,2\n", "which column"),
        (b"file,label\n", "no row"),
        (b"file,label\na.png,caf\xe9\n", "not UTF-8"),
    ],
)
def test_an_ambiguous_csv(tmp_path, content, cause):
    (write(tmp_path, "a.png", "b.png") / "l.csv").write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.zoo.pictures(tmp_path / "l.csv", **RAW)


@pytest.mark.parametrize("keep", [0, 10, 60])
def test_an_unreadable_picture_is_named(tmp_path, keep):
    path = write(tmp_path, "broken.png", picture=Image.effect_noise((40, 40), 50)) / "broken.png"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(wb.WorkbenchError, match=r"Cannot read the picture '.*broken\.png'"):
        list(wb.zoo.pictures(tmp_path, **RAW))


@pytest.mark.parametrize(
    ("names", "options", "cause"),
    [
        ([], {}, "no pictures"),
        (["a.png", "cat/b.png"], {}, "pictures of its own"),
        (["cat/b.png"], {"classes": ["dog"]}, "label 'cat', which is none of: 'dog'"),
        (["a.png"], {"mean": 127.5, "std": 127.5}, "from 0 to 1"),
        (["a.png"], {"mean": [0, 0]}, "one for each channel"),
        (["a.png"], {"resize": 2}, "smaller than its size"),
        (["a.png"], {"split": "test"}, "for a CSV"),
        (["train/cat/a.png", "val/cat/b.png"], {"split": "test"}, "Choose from: 'train', 'val'"),
        (["train/cat/a.png", "test/b.png"], {}, "pictures of its own.* or give split="),
        (["train/cat/a.png", "train/dog/b.png", "test/images/c.png"], {"split": "train"}, "No other split.*images"),
        (["may/cat/a.png", "may/dog/b.png", "june/cat/c.png"], {}, "are 'june', 'may', or .* 'cat', 'dog'"),
        (["unzipped/cat/a.png", "unzipped/dog/b.png"], {"classes": 2}, "are 'unzipped', or .* 'cat', 'dog'"),
        (["crane/a.png"], {"classes": ["crane", "stork", "crane"]}, "several classes"),
    ],
)
def test_bad_folders_and_options(tmp_path, names, options, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.zoo.pictures(write(tmp_path, *names), **RAW | options)


def test_an_empty_class_folder_is_not_skipped_unseen(tmp_path):
    (write(tmp_path, "cat/a.png", "fox/b.png") / "dog").mkdir()
    with pytest.raises(wb.WorkbenchError, match="dog' has no pictures"):
        wb.zoo.pictures(tmp_path, **RAW)
    assert sorted(wb.zoo.pictures(tmp_path, **RAW, classes=["cat", "dog", "fox"]).labels) == [0, 2]


def test_deep_pictures(tmp_path):
    assert pixels(write(tmp_path, "a.png", picture=Image.new("I;16", (4, 4), 7), transparency=7)).min() == 255
    with pytest.raises(wb.WorkbenchError, match="32 bits"):
        pixels(write(tmp_path, "0.tif", picture=Image.new("I", (4, 4), 7)))


@pytest.mark.slow
def test_the_imagenet_pictures_score_as_published(imagenet):
    options = {"size": 224, "resize": 256, "mean": 0.5, "std": 0.5, "classes": 1000}
    data = wb.zoo.pictures(imagenet / "labels.csv", split="evaluation", **options)
    fn = wb.compile(wb.load(imagenet / "mobilenetv2.onnx"))
    assert sum(fn.run(feeds)["logits"].argmax() == label for feeds, label in zip(data, data.labels, strict=True)) == 252
