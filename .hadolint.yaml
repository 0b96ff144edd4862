ignored:
  # Debian's archive drops a version when it publishes a fix, so a pin would break the build.
  - DL3008
