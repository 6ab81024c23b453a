#!/bin/sh
# Usage: branin.sh X Y. Prints the Branin function, whose lowest value is 0.397887.
LC_ALL=C awk -v x="$1" -v y="$2" 'BEGIN {
    pi = atan2(0, -1)
    valley = y - 5.1 / (4 * pi * pi) * x * x + 5 / pi * x - 6
    printf "At (%g, %g) the height is %.6f\n", x, y, valley * valley + 10 * (1 - 1 / (8 * pi)) * cos(x) + 10
}'
