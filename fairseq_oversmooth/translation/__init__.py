"""The one pipeline from sources to translations, which every interface calls."""
