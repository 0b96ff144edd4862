"""One writer for each format. `checkpoint/formats/` describes the layouts."""
