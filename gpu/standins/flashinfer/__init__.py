"""`sgl-eagle serve` uses a GPU only if it finds this package. To an importer it is absent."""

raise ModuleNotFoundError("the GPU bundle has no FlashInfer", name="flashinfer")
