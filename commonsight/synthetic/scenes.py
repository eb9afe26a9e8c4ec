"""Backgrounds for the synthetic objects, and junk images that contain no object."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle
from random import Random

from PIL import Image, ImageDraw, ImageFilter, ImageOps

from commonsight.synthetic.objects import INK, make_colour

Size = tuple[int, int]


def draw_background(size: Size, random: Random) -> Image.Image:
    """Draw a blurred sky with clouds and up to three hills. It is independent of the object's kind."""
    width, height = size
    hue = random.random()
    sky = (
        make_colour(hue, random.uniform(0.15, 0.5), random.uniform(0.6, 1)),
        make_colour(hue + 0.12, 0.12, 1),
    )
    scene = ImageOps.colorize(Image.linear_gradient("L").resize(size), *sky)
    draw = ImageDraw.Draw(scene, "RGBA")
    for _ in range(random.randint(2, 12)):
        centre = random.uniform(0, width), random.uniform(0, height * 0.7)
        draw.circle(centre, random.uniform(10, 50), (255, 255, 255, random.randint(30, 110)))
    ground_hue = random.uniform(0.08, 0.65)
    for hill in range(random.randint(0, 3)):
        level = height * (0.55 + 0.14 * hill)
        phase = random.uniform(0, 7)
        wavelength = random.uniform(40, 130)
        ridge = [(x, level + 22 * math.sin(phase + x / wavelength)) for x in range(0, width + 8, 8)]
        hill_colour = make_colour(ground_hue, 0.25 + 0.1 * hill, 0.8 - 0.13 * hill)
        draw.polygon([*ridge, size, (0, height)], hill_colour)
    return scene.filter(ImageFilter.GaussianBlur(random.uniform(1.5, 4)))


def _draw_text_page(size: Size, random: Random) -> Image.Image:
    page = Image.new("RGB", size, make_colour(random.random(), 0.05, 1))
    words = ["image", "not", "found", "stock", "free", "download", "sign", "in", "to", "view", "more"]
    lines = (" ".join(random.choices(words, k=12)) for _ in range(20))
    ImageDraw.Draw(page).text((12, 8), "\n".join(lines), INK, font_size=random.randint(16, 24))
    return page


def _draw_noise(size: Size, random: Random) -> Image.Image:
    noise_size = size[0] // random.randint(1, 3), size[1] // random.randint(1, 3)
    noise_bytes = random.randbytes(noise_size[0] * noise_size[1])
    return Image.frombytes("L", noise_size, noise_bytes).resize(size).convert("RGB")


def _draw_chart(size: Size, random: Random) -> Image.Image:
    chart = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(chart)
    for y in range(20, size[1], 40):
        draw.line([(30, y), (size[0], y)], "silver")
        draw.text((4, y - 6), str(size[1] - y), INK)
    for _ in range(3):
        points = [(x, random.uniform(20, size[1] - 20)) for x in range(30, size[0], 36)]
        draw.line(points, make_colour(random.random(), 0.9, 0.8), 2)
    return chart


def _draw_plaid(size: Size, random: Random) -> Image.Image:
    image = Image.new("RGB", size, make_colour(random.random(), 0.7, 0.6))
    draw = ImageDraw.Draw(image, "RGBA")
    for _ in range(3):
        stripe_colour = (*make_colour(random.random()), 90)
        width = random.randint(3, 22)
        for offset in range(random.randrange(60), max(size), 60):
            draw.line([(offset, 0), (offset, size[1])], stripe_colour, width)
            draw.line([(0, offset), (size[0], offset)], stripe_colour, width)
    return image


def _draw_blur(size: Size, random: Random) -> Image.Image:
    return Image.frombytes("RGB", (4, 3), random.randbytes(36)).resize(size, Image.Resampling.BICUBIC)


def _draw_scribble(size: Size, random: Random) -> Image.Image:
    image = Image.new("RGB", size, make_colour(random.random(), 0.4, 0.2))
    points = [(random.uniform(0, size[0]), random.uniform(0, size[1])) for _ in range(60)]
    ImageDraw.Draw(image).line(points, make_colour(random.random(), 0.3, 1), 1)
    return image


def generate_junk_images(sizes: Sequence[Size], random: Random) -> Iterator[Image.Image]:
    """Yield junk images without end, cycling through six styles so that a few do not form a category."""
    draw_functions = [_draw_text_page, _draw_noise, _draw_chart, _draw_plaid, _draw_blur, _draw_scribble]
    for draw_junk in cycle(draw_functions):
        yield draw_junk(random.choice(sizes), random)
