"""Draws the picture of the README and the field tutorial, from the tutorial's result:

python docs/plate.py prediction.vtu
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import meshio

mesh = meshio.read(sys.argv[1])
x, y, _ = (mesh.points + 0.2 * mesh.point_data['displacement']).T
top = mesh.cell_data['true_stress'][0].max()
panels = [
    ('true_stress', "The solver's stress", 'viridis', 0, top),
    ('predicted_stress', "The network's stress", 'viridis', 0, top),
    ('stress_error', 'Their difference', 'RdBu_r', -top / 2, top / 2),
]
figure, axes = plt.subplots(1, 3, figsize=(10, 2.8), layout='constrained')
for ax, (name, title, colours, low, high) in zip(axes, panels):
    drawn = ax.tripcolor(
        x, y, mesh.cells[0].data, facecolors=mesh.cell_data[name][0], cmap=colours
    )
    drawn.set_clim(low, high)
    figure.colorbar(drawn, shrink=0.8)
    ax.set(title=title, aspect='equal')
    ax.axis('off')
figure.savefig(Path(__file__).parent / 'images/fields.png', dpi=100)
