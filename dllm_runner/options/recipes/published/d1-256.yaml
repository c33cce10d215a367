description: Another name for d1
include: d1
