"""The five referring datasets in miniature, laid out as they are published."""

import json

import h5py
import numpy as np
from PIL import Image
from scipy.io import savemat

from ds_train.engines.video_seg.predict import mask_png
from tests.support.datasets import video, write
from tests.support.helpers import picture

SIZE = (40, 32)


def objects_at(frame, size=SIZE):
    """Object 1 moves right. Object 2 leaves after the third frame."""
    numbers = np.zeros(size[::-1], np.uint8)
    numbers[2:12, frame : frame + 9] = 1
    numbers[20:30, 25:38] = 2 * (frame < 3)
    return numbers


def expressions(root, split, lengths, sentences=2, labelled=True, davis=False):
    """Ref-YouTube-VOS or Ref-DAVIS17. `lengths` gives each video's number of frames."""
    videos = {}
    for name, length in lengths.items():
        frames = [f"{at * (1 if davis else 5):05d}" for at in range(length)]
        for at, frame in enumerate(frames):
            write(root / split / "JPEGImages" / name / f"{frame}.jpg", picture((length, at), SIZE))
            if labelled:
                write(root / split / "Annotations" / name / f"{frame}.png", mask_png(objects_at(at)))
        said = {
            str(at): {"exp": f"The thing on the left, {at}"}
            | ({"obj_id": str(1 + (at // 4 if davis else at % 2))} if labelled else {})
            for at in range(sentences)
        }
        videos[name] = {"frames": frames, "expressions": said}
    objects = {"objects": {"1": {"category": "zebra"}, "2": {"category": "ape"}}}
    write(root / split / "meta.json", json.dumps({"videos": dict.fromkeys(lengths, objects)}))
    return write(
        root / "meta_expressions" / split / "meta_expressions.json", json.dumps({"videos": videos}, indent=1)
    )


def refcoco(root, name="refcoco", images=3):
    """Two sentences for each image, and images of several shapes."""
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "object"}]}
    for at in range(2 * images):
        file, size = f"COCO_train2014_{at // 2:012d}.jpg", (40 + at // 2 % 3 * 9, 32)
        write(root / "train2014" / file, picture(at // 2, size))
        content["images"].append(
            {
                "id": at,
                "file_name": file,
                "width": size[0],
                "height": size[1],
                "caption": f"{name} square {at % 2}",
            }
        )
        left = 4 + at % 2 * 16
        ring = [left, 8, left + 12, 8, left + 12, 20, left, 20]
        content["annotations"].append(
            {"id": at, "image_id": at, "category_id": 1, "bbox": [left, 8, 12, 12], "segmentation": [ring]}
        )
    return write(root / name / f"instances_{name}_train.json", json.dumps(content))


def a2d(root):
    """`one` trains, with two actors. `two` tests, with one, whose masks have no axis for instances."""
    usage = {"one": 0, "two": 1, "missed": 0}
    rows = (f"{name},11,00:00:01,00:00:02,48,64,24,2,{split}\n" for name, split in usage.items())
    write(root / "Release/videoset.csv", "".join(rows))
    texts = root / "text_annotations"
    write(texts / "a2d_missed_videos.txt", "missed\n")
    for name, instances in (("one", [0, 1]), ("two", [0])):
        write(root / f"Release/clips320H/{name}.mp4", video(24))
        (folder := texts / "a2d_annotation_with_instances" / name).mkdir(parents=True)
        for frame in (2, 15, 23):
            masks = [(objects_at(frame - 1, (64, 48)) == 1).T, np.eye(64, 48)][: len(instances)]
            with h5py.File(folder / f"{frame:05d}.h5", "w") as file:
                file["instance"] = np.array(instances, float)
                file["reMask"] = np.squeeze(masks).astype(np.uint8)
    said = ["one,0,a bar", 'one,1,"a line, thin"', "one,1 (copy),again", "two,0,the bar", "missed,0,nothing"]
    return write(texts / "a2d_annotation.txt", "\n".join(["video_id,instance_id,query", *said, ""]))


def jhmdb(root):
    for name, length in (("wave_1", 18), ("wave_2", 5)):
        for at in range(length):
            write(root / f"Rename_Images/wave/{name}/{at + 1:05d}.png", picture((length, at), SIZE, "PNG"))
        (folder := root / "puppet_mask" / "wave" / name).mkdir(parents=True)
        savemat(
            folder / "puppet_mask.mat",
            {"part_mask": np.dstack([objects_at(at) == 1 for at in range(length)]) * 1},
        )
    return write(root / "jhmdb_annotation.txt", "video_id,query\nwave_1,a man waves\nwave_2,a girl waves\n")


def read_mask(file):
    return np.asarray(Image.open(file))
