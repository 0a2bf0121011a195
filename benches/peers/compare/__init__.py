"""Times gpunorm beside its peers, and across random shapes."""
