"""Stands in for this package of CANN."""

import cann_stand_in

cann_stand_in.fill(__name__)
