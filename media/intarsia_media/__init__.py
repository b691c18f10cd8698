"""From a URL or bytes to upright sRGB pixels, pages and frames."""
