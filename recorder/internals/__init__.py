"""What the recorder needs of torch's private APIs. This file imports nothing, since `late_import` runs before torch."""
