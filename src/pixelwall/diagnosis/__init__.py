"""What an attack did to a vision transformer's attention: measuring it, naming it and drawing it."""
