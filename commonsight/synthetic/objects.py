"""The kinds of synthetic object. Each `draw_KIND` returns a random instance on a transparent square."""

import colorsys
import math
from random import Random

from PIL import Image, ImageChops, ImageDraw

CANVAS_SIDE = 600
INK = (38, 36, 46)  # the colour of outlines and text

Colour = tuple[int, int, int]


def make_colour(hue: float, saturation: float = 0.75, value: float = 0.95) -> Colour:
    """Return the 8-bit RGB colour for `hue`, `saturation` and `value`, each from 0 to 1."""
    red, green, blue = (round(255 * channel) for channel in colorsys.hsv_to_rgb(hue % 1, saturation, value))
    return red, green, blue


def _create_canvas() -> tuple[Image.Image, ImageDraw.ImageDraw]:
    canvas = Image.new("RGBA", (CANVAS_SIDE, CANVAS_SIDE))
    return canvas, ImageDraw.Draw(canvas)


def _apply_shading(canvas: Image.Image) -> Image.Image:
    """Return `canvas` multiplied by a radial gradient, like a sphere lit from the top left."""
    shade = (
        Image.radial_gradient("L")
        .crop((40, 50, 256, 256))
        .point(lambda distance: 255 - distance * distance // 420)
    )
    return ImageChops.multiply(canvas, shade.resize(canvas.size, Image.Resampling.BILINEAR).convert("RGBA"))


def draw_balloon(random: Random) -> Image.Image:
    """Draw a balloon with colours and proportions from `random`."""
    canvas, draw = _create_canvas()
    hue = random.random()
    hue_step = random.uniform(0.08, 0.5)
    panel_count = random.randint(3, 6)
    width = random.uniform(175, 215)
    for x in (-1, 1):
        draw.line([(300 + 50 * x, 470), (300 + 34 * x, 535)], INK, 5)
    for panel in range(panel_count, 0, -1):
        half_width = width * math.sin(panel / panel_count * math.pi / 2)
        side = [(half_width * math.sin(t / 20), 200 - 190 * math.cos(t / 20)) for t in range(45)]
        side.append((half_width * 0.27, 475))
        outline = [(300 + x, y) for x, y in side] + [(300 - x, y) for x, y in reversed(side)]
        draw.polygon(outline, make_colour(hue + hue_step * (panel % 3), random.uniform(0.55, 0.9), 1), INK, 2)
    draw.rounded_rectangle((260, 530, 340, 592), 10, (176, 122, 66), INK, 3)
    for y in range(545, 590, 12):
        draw.line([(262, y), (338, y)], (116, 76, 40), 3)
    return _apply_shading(canvas)


def draw_fish(random: Random) -> Image.Image:
    """Draw a fish with colours and proportions from `random`."""
    canvas, draw = _create_canvas()
    hue = random.random()
    half_height = random.uniform(100, 150)
    tail_half_height = random.uniform(85, 135)
    body = make_colour(hue, 0.7, 1)
    fins = make_colour(hue + random.uniform(0.05, 0.3), 0.85)
    draw.polygon(
        [(430, 300), (592, 300 - tail_half_height), (550, 300), (592, 300 + tail_half_height)], fins, INK, 3
    )
    draw.polygon([(170, 320 - half_height), (310, 235 - half_height), (400, 350 - half_height)], fins, INK, 3)
    draw.polygon([(230, 280 + half_height), (340, 350 + half_height), (360, 260 + half_height)], fins, INK, 3)
    draw.ellipse((10, 300 - half_height, 480, 300 + half_height), body, INK, 4)
    scale_size = random.randint(26, 40)
    for column, x in enumerate(range(175, 430, scale_size * 2 // 3)):
        for y in range(150 + column % 2 * scale_size // 2, 450, scale_size):
            if ((x - 245) / 215) ** 2 + ((y - 300) / (half_height - 18)) ** 2 < 1:
                box = (x - scale_size / 2, y - scale_size / 2, x + scale_size / 2, y + scale_size / 2)
                draw.arc(box, -80, 80, make_colour(hue, 0.9, 0.6), 3)
    draw.arc((20, 325 - half_height, 165, 275 + half_height), -60, 60, INK, 4)
    draw.polygon([(175, 320), (275, 320), (240, 380)], fins, INK, 3)
    draw.circle((88, 275), 24, "white", INK, 3)
    draw.circle((84, 275), 12, INK)
    draw.line([(16, 316), (62, 326)], INK, 4)
    return _apply_shading(canvas)


def draw_house(random: Random) -> Image.Image:
    """Draw a house with colours and proportions from `random`."""
    canvas, draw = _create_canvas()
    hue = random.random()
    eaves_y = random.randint(220, 280)
    window_count = random.randint(2, 4)
    roof = make_colour(random.choice([0.0, 0.04, 0.6]), random.uniform(0.3, 0.8), random.uniform(0.45, 0.8))
    draw.rectangle((410, 70, 462, 220), (165, 85, 66), INK, 3)
    draw.rectangle((70, eaves_y, 530, 570), make_colour(hue, random.uniform(0.1, 0.5), 1), INK, 4)
    for y in range(eaves_y, 570, 22):
        draw.line([(74, y), (526, y)], make_colour(hue, 0.4, 0.78), 2)
    ridge_half_width = random.choice([0, 0, 90])
    draw.polygon(
        [(20, eaves_y), (300 - ridge_half_width, 60), (300 + ridge_half_width, 60), (580, eaves_y)],
        roof,
        INK,
        4,
    )
    door_column = random.randrange(window_count)
    for column in range(window_count):
        x = 70 + 460 * (column + 0.5) / window_count
        for y in (eaves_y + 30, 445):
            if (column, y) == (door_column, 445):
                draw.rectangle((x - 40, 430, x + 40, 570), make_colour(hue + 0.5, 0.7, 0.6), "white", 6)
                draw.circle((x + 20, 505), 6, "gold")
            else:
                draw.rectangle((x - 38, y, x + 38, y + 88), (70, 110, 150), "white", 7)
                draw.line([(x, y), (x, y + 88), (x, y + 44), (x - 38, y + 44), (x + 38, y + 44)], "white", 5)
    return _apply_shading(canvas)


def draw_flower(random: Random) -> Image.Image:
    """Draw a flower with colours and proportions from `random`."""
    canvas, draw = _create_canvas()
    hue = random.uniform(0.7, 1.17)
    petal_count = random.randint(9, 17)
    centre_radius = random.randint(60, 90)
    for ring, length in enumerate((290, 240)):
        for petal in range(petal_count):
            rotation = complex(0, 1) ** (4 * (petal + ring / 2 + random.uniform(-0.1, 0.1)) / petal_count)
            edge = [complex(1 - math.cos(t / 5), math.sin(t / 5) * 3.4 / petal_count) for t in range(32)]
            points = [300 + 300j + point * rotation * length / 2 for point in edge]
            fill = make_colour(hue + ring * 0.02, random.uniform(0.45, 0.75), 1)
            draw.polygon([(point.real, point.imag) for point in points], fill, make_colour(hue, 0.9, 0.6), 3)
    draw.circle((300, 300), centre_radius, (96, 58, 26))
    for seed in range(130):
        distance = centre_radius * math.sqrt(seed / 140)
        angle = seed * 2.39996  # the golden angle, in radians
        draw.circle((300 + distance * math.cos(angle), 300 + distance * math.sin(angle)), 4.5, (240, 185, 50))
    return _apply_shading(canvas)


def draw_car(random: Random) -> Image.Image:
    """Draw a car with colours and proportions from `random`."""
    canvas, draw = _create_canvas()
    body_colour = make_colour(random.random())
    roof_y = random.randint(150, 190)
    roof_end_x = random.randint(400, 500)
    draw.polygon(
        [(130, 285), (210, roof_y), (roof_end_x, roof_y), (roof_end_x + 70, 285)], body_colour, INK, 4
    )
    draw.polygon([(165, 275), (220, roof_y + 16), (305, roof_y + 16), (305, 275)], (190, 225, 245), INK, 3)
    draw.polygon(
        [(320, 275), (320, roof_y + 16), (roof_end_x - 10, roof_y + 16), (roof_end_x + 40, 275)],
        (190, 225, 245),
        INK,
        3,
    )
    draw.rounded_rectangle((10, 275, 590, 400), random.randint(25, 50), body_colour, INK, 4)
    draw.line([(165, 280), (185, 385), (312, 385), (312, 280)], INK, 3)
    draw.rounded_rectangle((265, 298, 298, 308), 4, "white", INK)
    draw.ellipse((16, 300, 56, 330), (255, 240, 150), INK, 3)
    draw.rectangle((568, 305, 588, 335), (220, 40, 40), INK, 2)
    for x in (125, 470):
        draw.circle((x, 395), 64, INK)
        draw.circle((x, 395), 38, (215, 218, 225))
        for spoke in range(0, 360, 72):
            draw.pieslice((x - 31, 364, x + 31, 426), spoke, spoke + 36, (90, 92, 104))
        draw.circle((x, 395), 11, (215, 218, 225))
    return _apply_shading(canvas)


# The keys are the labels in truth.csv.
KINDS = {
    "fish": draw_fish,
    "house": draw_house,
    "car": draw_car,
    "balloon": draw_balloon,
    "flower": draw_flower,
}
