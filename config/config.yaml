# The settings that most runs need, at their defaults. config/README.md explains these and the rest.
# Any of them can also be given as `--config name=value`.

# A slide, a folder or a sheet. Empty runs the demo.
slides:
results: results
# The pixel size in µm, only for slides or patches that lack one.
mpp:
# default, paper, or a folder that `train` made. Empty is the default.
model:
# auto, cpu or cuda.
device: auto
# Any of ome-zarr, tiatoolbox and features.
exports: []
