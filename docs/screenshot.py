"""Run the demo, open its logs in a real TensorBoard and a real browser, and save the README's picture.

The argument is a new folder for the demo. Its path shows in the picture, so choose a short one.
Every tab is also saved to build/screenshots, to look at.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from PIL import Image
from selenium import webdriver
from selenium.webdriver.chrome.service import Service
from tensorboard.program import TensorBoard

ROOT = Path(__file__).resolve().parent.parent
TABS = {
    "text": "&regexInput=guarded&tagFilter=alerts",
    "scalars": "&regexInput=plain|guarded&tagFilter=train_accuracy",
    "images": "",
    "custom_scalars": "",
    "timeseries": "",
}
# The README's picture: which box of which tab goes where.
SIZE = (1290, 524)
PARTS = (
    ("scalars", (0, 0, 1290, 64), (0, 0)),  # the bar at the top
    ("scalars", (366, 180, 726, 435), (0, 64)),  # the chart
    ("scalars", (20, 474, 330, 530), (30, 330)),  # its runs
    ("text", (370, 180, 1300, 640), (360, 64)),
)
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"


def browser() -> webdriver.Chrome:
    chromium, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if chromium is None or driver is None:
        sys.exit("This needs chromium and chromedriver on PATH.")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), "--disable-component-update", "--window-size=1500,960", *["--no-sandbox"] * is_root]:
        options.add_argument(flag)
    return webdriver.Chrome(options, Service(driver))


def main(folder: Path) -> None:
    shots = ROOT / "build" / "screenshots"
    shots.mkdir(parents=True, exist_ok=True)
    folder.mkdir()
    try:
        shutil.copy(ROOT / "examples" / "demo.py", folder)
        subprocess.run([sys.executable, "demo.py"], cwd=folder, check=True, capture_output=True)
        board = TensorBoard()
        board.configure([None, "--logdir", f"{folder}/lightning_logs", "--host", "127.0.0.1", "--port", "0"])
        url = board.launch()
        with browser() as page:
            for tab, filters in TABS.items():
                page.get("about:blank")
                page.get(f"{url}#{tab}{filters}")
                time.sleep(5)
                page.save_screenshot(shots / f"{tab}.png")
    finally:
        shutil.rmtree(folder)
    picture = Image.new("RGB", SIZE, "white")
    for tab, box, corner in PARTS:
        picture.paste(Image.open(shots / f"{tab}.png").crop(box), corner)
    picture.save(ROOT / "docs" / "tensorboard.png", optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
