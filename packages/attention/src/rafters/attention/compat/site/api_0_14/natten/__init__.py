"""rafters, under the name and the API of NATTEN 0.14."""

from rafters.attention.compat.install import become_natten

become_natten("0.14")
