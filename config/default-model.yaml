# The data of the shipped models. docs/model-card.md says how to lay it out under data=DIR.
#
#   snakemake --cores 16 train --configfile config/default-model.yaml --config data=DIR steps=550

name: default
labels: ["mixed:ignore", "IDC:ductal_carcinoma", "ILC:lobular_carcinoma"]
sources:
  - {name: BACH, kind: bach, path: bach, weight: 56}
  - {name: BreaKHis, kind: breakhis, path: breakhis, weight: 12}
  - name: TCGA
    kind: patches
    path: tcga/labels.csv
    weight: 10
    terms: Crops of TCGA-BRCA, model-labelled from their cell dots (Abousamra et al., ICCV 2021; BSD-3-Clause)
  - name: BCNB
    kind: patches
    path: bcnb/labels.csv
    weight: 3
    terms: Tumour regions of core biopsies (Xu et al., Frontiers in Oncology 11, 2021; non-commercial research only)
  # A positive from the laboratory of the clear scans, or its look alone would mean no cancer.
  - &scan
    name: pancreas carcinoma
    kind: slides
    path: scans/pancreas-carcinoma.tif
    label: invasive
    weight: 5
    terms: Pathology Atlas (S. Balci and colleagues; MIT)
  - &clear {<<: *scan, name: skin, path: scans/skin.tif, label: normal, weight: 2}
  - {<<: *clear, name: scar, path: scans/scar.tif, weight: 2}
  - {<<: *clear, name: granulation, path: scans/granulation.tif, weight: 3}
  - {<<: *clear, name: fat necrosis, path: scans/fat-necrosis.tif, weight: 2}
  - {<<: *clear, name: lymph nodes, path: scans/lymph-nodes.tif, weight: 3}
  - {<<: *clear, name: appendix, path: scans/appendix.tif, weight: 4}
  - {<<: *clear, name: liver, path: scans/liver.tif, weight: 1}
  - name: validation
    kind: slides
    path: validation/sheet.csv
    call_only: true
    terms: Parts of scans of other organs, model-labelled from the diagnoses of the Pathology Atlas (S. Balci and colleagues; MIT)
