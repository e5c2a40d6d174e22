"""Python finds this in place of the library while its folder comes first in the search path."""

from paceline.common.patching import redirect

redirect(__name__)
