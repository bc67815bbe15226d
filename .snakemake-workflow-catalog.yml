usage:
  mandatory-flags:
    desc: Name your slides. Without this, the demo runs.
    flags: --config slides=PATH
  software-stack-deployment:
    conda: true
  report: true
