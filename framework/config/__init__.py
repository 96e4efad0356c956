"""From a command line and YAML files to plain, checked objects."""
