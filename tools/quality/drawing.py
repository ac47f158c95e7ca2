"""Seeded drawing of defects, lesions and other pictures. Images are float32 RGB [SIZE, SIZE, 3], from 0 to 255."""

import cv2
import numpy as np

SIZE = 128
X, Y = np.meshgrid(*[(np.arange(SIZE, dtype=np.float32) + 0.5) * 2 / SIZE - 1] * 2)
RADIUS = np.hypot(X, Y)
GLARE_COLORS = (250, 250, 245), (255, 235, 150), (255, 190, 150), (175, 185, 185), (200, 215, 235), (200, 215, 140)


def blur_image(image, sigma):
    return cv2.GaussianBlur(image, (0, 0), sigma)


def blend_color(image, color, opacity):
    return image + (np.asarray(color, np.float32) - image) * opacity[..., None]


def draw_noise(rng, cell_count):
    """Return smooth noise [SIZE, SIZE] with a standard deviation of about 1."""
    cells = rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(cells, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)


def draw_log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_occlusion(rng, fraction):
    """Return the opacity of a soft half-plane, crescent or spot that covers `fraction` of the fundus."""
    angle = float(rng.choice([rng.uniform(0, 2 * np.pi), np.pi / 2 * rng.integers(4)]))
    x, y = float(np.cos(angle)), float(np.sin(angle))
    offset = rng.uniform(0, 0.9)
    distance = np.hypot(X + offset * x, Y + offset * y)
    field = [X * x + Y * y, distance, -distance][rng.integers(3)] + rng.uniform(0, 0.12) * draw_noise(rng, 4)
    level = float(np.quantile(field[::4, ::4][RADIUS[::4, ::4] < 1], 1 - fraction))
    return 0.5 + 0.5 * np.tanh((field - level) / rng.uniform(0.08, 0.35))


def add_blur(rng, image, is_severe):
    """Defocus `image`, veil it as a cataract does, or both."""
    kind = rng.integers(3)
    if is_severe:
        sigma, contrast = [(draw_log_uniform(rng, 1.7, 7), 1), (0.9, 0.16), (rng.uniform(1.3, 2.5), 0.4)][kind]
        contrast *= rng.uniform(0.6, 1)
    else:
        sigma, contrast = [(rng.uniform(0.3, 0.7), 1), (0.3, rng.uniform(0.55, 0.9)), (0.45, 0.8)][kind]
    veil = blur_image(image, 6) * 0.6 + 0.4 * image.mean((0, 1)) + rng.uniform(0, 60)
    return contrast * blur_image(image, sigma) + (1 - contrast) * veil


def _draw_defect_opacity(rng, is_severe):
    if is_severe:
        return draw_occlusion(rng, rng.uniform(0.42, 0.85)) * rng.uniform(0.92, 1)
    if rng.random() < 0.5:
        return draw_occlusion(rng, rng.uniform(0.01, 0.1)) * rng.uniform(0.4, 1)
    return draw_occlusion(rng, rng.uniform(0.1, 0.6)) * rng.uniform(0.1, 0.4)


def add_shadow(rng, image, is_severe):
    return blend_color(image, rng.uniform(0, 22) * rng.uniform(0.7, 1.2, 3), _draw_defect_opacity(rng, is_severe))


def add_glare(rng, image, is_severe):
    if is_severe and rng.random() < 0.15:  # overexposure
        return (image * (rng.uniform(270, 400) / max(float(image[..., 1].mean()), 1)) + rng.uniform(0, 60)).clip(0, 255)
    color = np.array(GLARE_COLORS[rng.integers(len(GLARE_COLORS))]) * rng.uniform(0.8, 1.05)
    return blend_color(image, color * rng.uniform(0.95, 1.05, 3), _draw_defect_opacity(rng, is_severe))


def add_rim_veil(rng, image):
    """Add the greenish scattered light that many cameras show toward the rim, through which vessels stay visible."""
    x, y = rng.normal(0, 0.12, 2).tolist()
    weight = (np.hypot(X - x, Y - y).clip(0, 1.05) ** rng.uniform(1.5, 5))[..., None]
    veil = np.float32([rng.uniform(0.5, 1), 1, rng.uniform(0.3, 0.85)]) * rng.uniform(25, 110)
    return image * np.float32([rng.uniform(0.6, 1), 1, 1]) * (1 - rng.uniform(0, 0.35) * weight) + veil * weight


def _draw_spots(rng, count, radius, spread):
    plane, center = np.zeros((2 * SIZE, 2 * SIZE), np.uint8), rng.normal(0, 0.2, 2)
    for x, y in (center + rng.normal(0, spread, (count, 2)) + 1) * SIZE:
        cv2.circle(plane, (int(x), int(y)), max(round(radius * SIZE * rng.uniform(0.4, 1.4)), 1), 255, -1)
    return cv2.resize(plane, (SIZE, SIZE), interpolation=cv2.INTER_AREA).astype(np.float32) / 255


def _draw_patch(rng, radius):
    x, y = rng.uniform(-0.5, 0.5, 2).tolist()
    outline = 0.22 * draw_noise(rng, 7) + 0.1 * draw_noise(rng, 20)
    return ((1 + outline - np.hypot(X - x, Y - y) / radius) * rng.uniform(5, 20)).clip(0, 1)


def add_lesions(rng, image):
    """Add exudates, haemorrhages, laser scars, atrophy with pigment, or the choroidal pattern of myopia."""
    for kind in rng.choice(6, rng.integers(1, 4), replace=False):
        pale = np.array([250, rng.uniform(190, 240), rng.uniform(90, 210)]) * rng.uniform(0.7, 1)
        if kind == 0:
            spots = _draw_spots(
                rng, int(draw_log_uniform(rng, 20, 900)), rng.uniform(0.008, 0.03), rng.uniform(0.1, 0.4)
            )
            image = blend_color(image, pale, spots * rng.uniform(0.6, 1))
        elif kind == 1:
            spots = _draw_spots(rng, int(rng.integers(10, 120)), rng.uniform(0.012, 0.05), rng.uniform(0.2, 0.5))
            image = blend_color(image, image * np.float32([0.65, 0.35, 0.4]), blur_image(spots, 0.6))
        elif kind == 2:
            spots = _draw_spots(rng, int(rng.integers(100, 400)), rng.uniform(0.015, 0.035), 0.7) * (RADIUS > 0.4)
            image = blend_color(image, pale * rng.choice([0.2, 0.8]), blur_image(spots, 0.6) * rng.uniform(0.3, 0.8))
        elif kind == 3:
            detail = (image + 4) / (blur_image(image, 3) + 4)  # vessels cross an atrophic area
            for _ in range(rng.integers(1, 4)):
                patch = _draw_patch(rng, rng.uniform(0.12, 0.5))
                texture = detail * (1 + 0.06 * draw_noise(rng, 24))[..., None]
                image = blend_color(image, pale * texture, patch * rng.uniform(0.6, 1))
                pigment = 4 * patch * (1 - patch) * (draw_noise(rng, 16) > 0.3)
                image = blend_color(image, (40, 25, 20), pigment * rng.uniform(0, 0.9))
        elif kind == 4:
            image = blend_color(image, image * np.float32([0.55, 0.25, 0.3]), _draw_patch(rng, rng.uniform(0.1, 0.35)))
        else:
            pattern = np.exp(-4 * draw_noise(rng, int(rng.integers(14, 36))) ** 2) - 0.4
            image = image * (1 + pattern[..., None] * np.float32([1, 0.8, 0.4]) * rng.uniform(0.1, 0.35))
    return image


def draw_widefield(rng, image):
    """Shrink the centre of `image` and stretch its periphery, mostly in a two-laser scanner's red and green."""
    is_scanner = rng.random() < 0.85
    scale, center = rng.uniform(0.2, 0.55 if is_scanner else 0.3), rng.normal(0, 0.06, 2)
    x, y = X - float(center[0]), Y - float(center[1])
    radius = np.hypot(x, y) + 1e-6
    factor = 0.95 / (radius**2 + (0.95 * scale) ** 2) ** 0.5  # 1 / scale at the centre
    relative = blur_image((image + 8) / (blur_image(image, 8) + 8) - 1, 0.3 / scale)
    detail = cv2.remap(relative, *[(axis * factor + 1) * SIZE / 2 - 0.5 for axis in (x, y)], cv2.INTER_LINEAR)
    detail *= np.float32([rng.uniform(0.1, 0.8) if is_scanner else 1, 1, 1]) * rng.uniform(0.6, 1.4)
    vessels = np.zeros((3 * SIZE, 3 * SIZE), np.uint8)
    for angle in rng.uniform(0, 2 * np.pi, rng.integers(14, 40)):
        headings = angle + rng.normal(0, 0.16, rng.integers(12, 34)).cumsum()
        start = center + scale * rng.uniform(0.1, 1.2) * np.array([np.cos(angle), np.sin(angle)])
        path = start + 0.03 * np.stack([np.cos(headings), np.sin(headings)], 1).cumsum(0)
        cv2.polylines(vessels, [((path + 1) * 1.5 * SIZE).astype(np.int32)], False, 255, 1)
    vessels = cv2.resize(vessels, (SIZE, SIZE), interpolation=cv2.INTER_AREA).astype(np.float32) / 255
    detail += (0.012 * draw_noise(rng, 50) - blur_image(vessels, 0.6) * rng.uniform(0, 0.5))[..., None]
    color = np.array([1, rng.uniform(0.42, 1.15), rng.uniform(-0.15, 0.15)]) * rng.uniform(70, 160)
    color = (color.clip(0) if is_scanner else image.mean((0, 1))).astype(np.float32)
    shading = np.dstack([draw_noise(rng, int(rng.integers(3, 7))) for _ in range(3)]) * (0.13 if is_scanner else 0.04)
    vignette = 1 - rng.uniform(0, 0.4) * RADIUS**2
    wide = color * np.exp(shading) * vignette[..., None] * (1 + detail)
    if rng.random() < 0.35:  # eyelids and lashes
        lashes = cv2.resize(rng.random((2, 48), np.float32), (SIZE, SIZE)) * rng.uniform(0, 0.3)
        lids = ((np.hypot(X * rng.uniform(0.6, 1), Y * rng.uniform(1.1, 1.6)) + lashes - 1) * 10).clip(0, 1)
        wide = blend_color(wide, rng.uniform(0, 170) * np.array([1, 1, rng.random()]), lids)
    return wide


def draw_texture(rng):
    """Return fractal noise, overlapping shapes with text, lights at night, or a lit sphere."""
    kind = rng.integers(4)
    if kind == 3:
        spots = sum(_draw_spots(rng, int(rng.integers(3, 300) / size), 0.006 * size, 0.7) for size in (1, 2, 5))
        background = rng.uniform(5, 60) + rng.uniform(0, 3) * draw_noise(rng, SIZE)
        return (background + blur_image(spots, 0.6) * rng.uniform(80, 220))[..., None] * np.ones(3, np.float32)
    if kind == 0:
        exponent, is_colored = rng.uniform(-1.2, 0.8), rng.random() < 0.5
        planes = [sum(draw_noise(rng, n) * n**exponent for n in (4, 12, 40, SIZE)) for _ in range(1 + 2 * is_colored)]
        noise = np.dstack(planes) * np.ones(3, np.float32)
        return 128 + noise * (rng.uniform(8, 70) / noise.std())
    if kind == 1:
        canvas = np.full((2 * SIZE, 2 * SIZE, 3), rng.integers(0, 256, 3), np.uint8)
        for shape in rng.integers(4, size=int(draw_log_uniform(rng, 3, 80))):
            (first, second), color = rng.integers(0, 2 * SIZE, (2, 2)).tolist(), rng.integers(0, 256, 3).tolist()
            if shape == 0:
                cv2.circle(canvas, first, second[0] // 4, color, -1)
            elif shape == 1:
                cv2.rectangle(canvas, first, second, color, int(rng.choice([-1, 2])))
            elif shape == 2:
                cv2.line(canvas, first, second, color, int(rng.integers(1, 5)))
            else:
                cv2.putText(canvas, bytes(rng.integers(48, 123, 14).tolist()).decode(), first, 0, 0.6, color)
        return cv2.resize(canvas, (SIZE, SIZE), interpolation=cv2.INTER_AREA).astype(np.float32)
    texture = 1 + rng.uniform(0, 0.1) * draw_noise(rng, int(draw_log_uniform(rng, 8, SIZE)))
    return (np.sqrt((1.1 - RADIUS**2).clip(0.05)) * texture)[..., None] * np.full(3, 200, np.float32)


def draw_external_eye(rng):
    """Return skin, sclera, iris and pupil, as a camera shows them before it is close enough."""
    x, y, radius = rng.normal(0, 0.15), rng.normal(0, 0.15), rng.uniform(0.3, 0.8)
    distance, angle = np.hypot(X - x, Y - y) / radius, np.arctan2(Y - y, X - x)
    fibers = 1 + 0.15 * rng.standard_normal(64, np.float32)[((angle + np.pi) * 10).astype(int)]
    iris = fibers[..., None] * rng.uniform(40, 150) * np.array([1, rng.uniform(0.5, 1), rng.uniform(0.2, 1)])
    image = blend_color(np.full((SIZE, SIZE, 3), (225, 195, 175), np.float32), iris, ((1 - distance) * 12).clip(0, 1))
    pupil = np.array([rng.choice([15, 200]), 15, 10]) * rng.uniform(0.6, 1.2)
    image = blend_color(image, pupil, ((rng.uniform(0.25, 0.65) - distance) * 30).clip(0, 1))
    lids = ((abs(Y - y) + 0.35 * (X - x) ** 2 - radius * rng.uniform(0.7, 1.3)) * 15).clip(0, 1)
    skin = np.array([215, 150, 115]) * rng.uniform(0.4, 1.1) * (1 + 0.06 * draw_noise(rng, 24))[..., None]
    image = blend_color(blend_color(image, skin, lids), (30, 20, 15), 3 * lids * (1 - lids))
    image = blend_color(image, (255, 255, 255), _draw_spots(rng, 2, 0.04, 0.1))
    return blur_image(image, rng.uniform(0.4, 2.5)) * (1 + 0.1 * draw_noise(rng, 4))[..., None]


def jitter_camera(rng, image):
    """Change the white balance, saturation, exposure, contrast, vignetting and sharpening."""
    image = image.clip(0, 255) * np.exp(rng.normal(0, [0.08, 0.12, 0.3])).astype(np.float32)
    if rng.random() < 0.1:
        image[..., 2] *= rng.uniform(0, 0.3)
    luma = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[..., None]
    image = (luma + (image - luma) * rng.uniform(0.65, 1.2)).clip(0.01)
    pivot = max(float(luma.mean()), 1)
    image = pivot * (image / pivot) ** draw_log_uniform(rng, 0.85, 1.35)
    gain = min(draw_log_uniform(rng, 0.25 if rng.random() < 0.15 else 0.65, 1.4), max(170 / pivot, 1))
    image *= (gain * np.exp(0.06 * draw_noise(rng, 3) - rng.uniform(-0.15, 0.4) * RADIUS**2))[..., None]
    return image + rng.uniform(-0.25, 0.45) * (image - blur_image(image, 0.9))
