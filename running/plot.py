"""Loss curves as an SVG by hand, which spares the user a plotting library."""

from dataclasses import dataclass

Points = list[tuple[int, float]]  # steps and their losses
MOST_POINTS = 500


def averaged(points: Points) -> Points:
    """A long run's, down to as many as can be seen."""
    stride = len(points) // MOST_POINTS + 1
    groups = [points[i : i + stride] for i in range(0, len(points), stride)]
    return [(group[-1][0], sum(loss for _, loss in group) / len(group)) for group in groups]


@dataclass(frozen=True)
class Axes:
    last: float
    low: float
    span: float

    @classmethod
    def around(cls, points: Points) -> "Axes":
        steps, losses = zip(*(points or [(0, 0.0)]), strict=True)
        return cls(max(*steps, 1), min(losses), (max(losses) - min(losses)) or 1)

    def x(self, step: float) -> float:
        return round(60 + 560 * step / self.last, 1)

    def y(self, loss: float) -> float:
        return round(310 - 270 * (loss - self.low) / self.span, 1)

    def line(self, points: Points, colour: str, style: str = 'stroke-width="1.5"') -> str:
        path = " ".join(f"{self.x(step)},{self.y(loss)}" for step, loss in points)
        return f'<polyline points="{path}" fill="none" stroke="{colour}" {style}/>'

    def dots(self, points: Points, colour: str, radius: int = 3) -> list[str]:
        return [f'<circle cx="{self.x(at)}" cy="{self.y(loss)}" r="{radius}" fill="{colour}"/>' for at, loss in points]

    def svg(self, drawn: list[str], height: int = 360) -> str:
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {height}" '
            'font-family="sans-serif" font-size="13">',
            f'<rect width="640" height="{height}" fill="white"/>',
            '<text x="340" y="352" text-anchor="middle">step</text>',
        ]
        for quarter in range(5):
            loss, step = self.low + self.span * quarter / 4, round(self.last * quarter / 4)
            parts.append(f'<path d="M60 {self.y(loss)}H620" stroke="#ddd"/>')
            parts.append(f'<text x="52" y="{self.y(loss) + 4}" text-anchor="end">{loss:.3g}</text>')
            parts.append(f'<text x="{self.x(step)}" y="332" text-anchor="middle">{step}</text>')
        return "\n".join([*parts, *drawn, "</svg>\n"])
