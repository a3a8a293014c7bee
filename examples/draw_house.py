"""Draws house.png, the picture that `make run` asks about."""

from pathlib import Path

from PIL import Image, ImageDraw

picture = Image.new("RGB", (1600, 800), "skyblue")
draw = ImageDraw.Draw(picture)
draw.rectangle((0, 600, 1600, 800), "forestgreen")
draw.ellipse((120, 70, 320, 270), "gold")
draw.rectangle((560, 360, 1000, 660), "firebrick")
draw.polygon([(510, 360), (780, 150), (1050, 360)], "dimgray")
draw.rectangle((735, 490, 825, 660), "saddlebrown")
for left in (605, 865):
    draw.rectangle((left, 420, left + 90, 510), "white", "black", 4)
draw.rectangle((1270, 440, 1330, 660), "saddlebrown")
draw.ellipse((1160, 220, 1440, 500), "darkgreen")
picture.resize((640, 320), Image.Resampling.LANCZOS).save(Path(__file__).with_name("house.png"))
