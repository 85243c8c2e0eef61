from .collecting import export_corpus as export_corpus
from .exporting import export_bundle as export_bundle
from .importing import import_bundle as import_bundle
