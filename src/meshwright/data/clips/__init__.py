"""Video and sound files, their subtitles and manifests, to clips."""
