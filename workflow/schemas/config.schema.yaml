$schema: "https://json-schema.org/draft/2020-12/schema"
description: pachi's settings. config/README.md explains how to choose each.
type: object
additionalProperties: false
$defs:
  path: &path {type: [string, "null"], format: path, minLength: 1, default: null}
  text: &text {type: [string, "null"], minLength: 1, default: null}
  mpp: &mpp {type: [number, "null"], minimum: 0.02, maximum: 50, default: null}
  share: &share {type: [number, "null"], minimum: 0, maximum: 1, default: null}
  names: &names {type: array, items: {type: string, minLength: 1}, uniqueItems: true, default: []}
  flag: &flag {type: boolean, default: false}
properties:
  slides: *path
  patches: *path
  results: {<<: *path, type: string, default: results}
  mpp: *mpp
  model: *path
  weights: *path

  min_confidence: *share
  min_area_mm2: {type: [number, "null"], minimum: 0, default: null}
  min_fraction: *share
  focus_confidence: *share
  max_risk: {<<: *share, maximum: 0.5}

  exports: {<<: *names, items: {enum: [ome-zarr, tiatoolbox, features]}}
  keep_tiles: *flag
  keep_maps: *flag

  device: {enum: [auto, cpu, cuda], default: auto}
  engine: {enum: [auto, torch, tuned], default: auto}
  cuda: {type: integer, enum: [12, 13], default: 13}
  scratch: *path
  tile_budget_gb: {type: [number, "null"], exclusiveMinimum: 0, default: null}
  parallel_batches: {type: [integer, "null"], minimum: 1, default: null}
  gpu_partition: {<<: *text, type: string, default: gpu}
  gres: *text

  bach: *path
  breakhis: *path
  sources:
    type: array
    default: []
    maxItems: 100
    items:
      type: object
      additionalProperties: false
      required: [kind, path]
      properties:
        kind: {enum: [patches, slides, bach, breakhis]}
        path: {type: [string, array], minLength: 1, minItems: 1, items: {type: string, minLength: 1}}
        name: {type: string, minLength: 1}
        weight: {type: number, exclusiveMinimum: 0, maximum: 1000000}
        label: {type: string, minLength: 1}
        mpp: *mpp
        terms: {type: string}
        call_only: {type: boolean}
  data: *path
  labels: *names
  columns: *names
  name: {type: string, pattern: "^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$", default: custom}
  target: *text
  encoder: *text
  tumour_only: *flag
  fold_by: {enum: [patient, site, null], default: null}
  severity: *names
  tumour: *names
  recipe: {enum: [finetune, pachi, paper, null], default: null}
  backbones: *names
  stain: {enum: [macenko, reinhard, vahadane, none, null], default: null}
  model_mpp: *mpp
  copies: {type: [integer, "null"], minimum: 0, maximum: 1000, default: null}
  epochs: {type: [integer, "null"], minimum: 1, maximum: 10000, default: null}
  steps: {type: [integer, "null"], minimum: 1, maximum: 10000000, default: null}
  batch_size: {type: [integer, "null"], minimum: 2, maximum: 1024, default: null}
  seed: {type: integer, minimum: 0, maximum: 1000000000, default: 0}
