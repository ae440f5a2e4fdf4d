from app.guest.main import run

run()
