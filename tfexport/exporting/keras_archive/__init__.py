"""These make KerasHub's tokenizers fit for `model.export()` and `ExportArchive`."""
