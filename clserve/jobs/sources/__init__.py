"""Input formats, which give a record for each input. Read tasks import these modules, so this one imports none."""
